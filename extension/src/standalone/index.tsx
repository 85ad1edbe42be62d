/**
 * The script inside a cell's text/html, for pages with no extension. It covers the static report with the views. Its
 * shadow root keeps the page's styles out, and a custom element learns when the host takes it out of the page.
 */
import { render } from 'preact';
import styles from '../../style/index.css?text';
import type { ReportData } from '../report';
import { createView, Report } from '../views/Report';

/** A notebook may hold outputs of several releases, and the views of an older one lack the newer tabs. */
const TAG = `tile-workbench-views-${document.currentScript?.textContent?.length}`;

class ViewsElement extends HTMLElement {
  private readonly view = createView();

  connectedCallback(): void {
    const { host } = this.getRootNode() as ShadowRoot;
    const report = JSON.parse(host.getAttribute('data-report') ?? '') as ReportData;
    this.style.display = 'block';
    render([<style>{styles}</style>, <Report report={report} standing={{}} view={this.view} host={{}} />], this);
  }

  disconnectedCallback(): void {
    render(null, this);
  }
}

// The first copy of this script in a page draws the reports of every copy, with the styles that go with it.
if (!customElements.get(TAG)) customElements.define(TAG, ViewsElement);
document.currentScript?.parentElement?.attachShadow({ mode: 'open' }).append(document.createElement(TAG));
