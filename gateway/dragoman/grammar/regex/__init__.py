"""Regular expressions: parsing to the IR, printing, and per-lexeme automata."""
