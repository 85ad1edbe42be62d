import js from '@eslint/js';
import typescript from 'typescript-eslint';

export default typescript.config({ ignores: ['lib', 'labextension'] }, js.configs.recommended, {
  files: ['src/**/*.{ts,tsx}'],
  extends: typescript.configs.recommendedTypeChecked,
  languageOptions: { parserOptions: { projectService: true, tsconfigRootDir: import.meta.dirname } },
  rules: {
    eqeqeq: 'error',
    // Lumino's signals take a method and its object separately.
    '@typescript-eslint/unbound-method': 'off',
    'no-restricted-syntax': [
      'error',
      {
        selector: ':matches(Identifier, JSXIdentifier)[name=/^(inner|outer|insertAdjacent|dangerouslySetInner)HTML$/]',
        message: 'A report holds text from the user, which must never be read as markup.',
      },
    ],
  },
});
