"""Code generation: a GrammarSpec in the formats that backends accept."""
