/** The build turns a style sheet imported this way into its minified text. */
declare module '*.css?text' {
  const text: string;
  export default text;
}
