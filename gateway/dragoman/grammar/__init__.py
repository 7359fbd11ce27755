"""The constraint compiler, its emitters and its runtime.

Each layer imports only those listed before it:

- `ir`: constructors, analyses and transforms of grammar nodes.
- `regex`: the regex parser, printers and lexeme automata.
- `json_schema`: JSON Schema resolution, normalization and lowering to grammar rules.
- `parsers`: the front ends for GBNF, Lark, choices, structural tags and stored GrammarSpecs.
- `emitters`: code generation for the grammar engines of backends.
- `runtime`: token masks, guards, forced completion and output verification.
- `compiler`: the entry point, `compile_constraint`.
"""
