/**
 * Builds what is committed and shipped: the text/html template in ../workbench/static, and the prebuilt extension in
 * labextension. `node build.mjs standalone` builds only the first.
 */
import { Buffer } from 'node:buffer';
import { execFileSync } from 'node:child_process';
import { mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { dirname, join } from 'node:path';
import process from 'node:process';
import { fileURLToPath } from 'node:url';
import { build } from 'esbuild';
import { gzipSync } from 'fflate';

const { resolve } = createRequire(import.meta.url);
process.chdir(dirname(fileURLToPath(import.meta.url)));

/** Imports `sheet.css?text` as its bundled, minified text. */
const styleText = {
  name: 'style-text',
  setup(bundler) {
    bundler.onLoad({ filter: /\.css$/ }, async ({ path }) => {
      const { outputFiles } = await build({ entryPoints: [path], bundle: true, minify: true, write: false });
      return { contents: outputFiles[0].text.trim(), loader: 'text' };
    });
  },
};

const options = { bundle: true, target: 'es2022', plugins: [styleText], logLevel: 'warning' };

/** The notices of the libraries that are bundled. */
const banner = { js: '/*! Includes Preact (MIT, (c) Jason Miller) and jsdiff (BSD-3-Clause, (c) Kevin Decker). */' };

async function buildStandalone() {
  const entryPoints = ['src/standalone/index.tsx'];
  const { outputFiles } = await build({ ...options, entryPoints, banner, format: 'iife', minify: true, write: false });
  // Unlike Node's zlib, this gives the same bytes on every machine.
  const script = Buffer.from(gzipSync(outputFiles[0].contents, { level: 9, mtime: 0 })).toString('base64');
  const page = readFileSync('src/standalone/template.html', 'utf8').replace('__SCRIPT__', script);
  mkdirSync('../workbench/static', { recursive: true });
  writeFileSync('../workbench/static/standalone.html', page);
}

async function buildLabExtension() {
  // JupyterLab supplies `dependencies` at run time. Everything else is bundled.
  const external = Object.keys(JSON.parse(readFileSync('package.json', 'utf8')).dependencies);
  await build({
    ...options,
    entryPoints: ['src/lab/index.ts'],
    banner,
    format: 'esm',
    external,
    outfile: 'lib/index.js',
  });
  const builder = join(dirname(resolve('@jupyter/builder')), 'build-labextension.js');
  const core = 'node_modules/@jupyterlab/core-meta/core.package.json';
  execFileSync(process.execPath, [builder, '--core-package-file', core, '.'], { stdio: 'inherit' });
}

await buildStandalone();
if (process.argv[2] !== 'standalone') await buildLabExtension();
