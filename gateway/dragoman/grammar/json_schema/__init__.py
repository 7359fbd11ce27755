"""The JSON Schema compiler. `compiler` is the entry point, and runs these passes in order:

1. `resolved_schema` validates the schema, converts it to draft 2020-12 and resolves references.
2. `normalizer` expands the applicators into disjunctive normal form (DNF), see `normal_form`.
3. `satisfiability` removes empty disjuncts, and replaces what is too large for rules by guards.
4. `lowering` translates the disjuncts into grammar rules, after `declared_keys` has narrowed them.
5. `lark_printer` prints the rules for llguidance.

Passes 2 and 3 are lazy: a nested subschema is normalized when its disjuncts are first requested.
"""
