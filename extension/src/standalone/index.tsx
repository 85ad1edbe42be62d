/**
 * The script inside a cell's text/html, for pages with no extension. A custom element is drawn wherever and whenever
 * the host inserts it, and its shadow root keeps the page's styles out.
 */
import { render } from 'preact';
import styles from '../../style/index.css?text';
import { createView } from '../model/state';
import { VERSION, type Report as ReportData } from '../report';
import { Report } from '../views/Report';

const TAG = `tile-workbench-report-v${VERSION}`;

class ReportElement extends HTMLElement {
  private readonly view = createView();
  private readonly mount = document.createElement('div');

  connectedCallback(): void {
    // The data comes before the element, as a parser connects an element before it has read its children.
    const report = JSON.parse(this.previousElementSibling?.textContent ?? '') as ReportData;
    if (!this.shadowRoot) {
      const style = document.createElement('style');
      style.textContent = `:host{display:block;width:100%}${styles}`;
      this.attachShadow({ mode: 'open' }).append(style, this.mount);
    }
    render(<Report report={report} view={this.view} host={{}} />, this.mount);
  }

  disconnectedCallback(): void {
    render(null, this.mount);
  }
}

if (!customElements.get(TAG)) customElements.define(TAG, ReportElement);
