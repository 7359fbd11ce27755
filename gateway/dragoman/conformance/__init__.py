"""The conformance runner, which tests constraint enforcement on a server or in the compiler.

`run_config.RunConfig` is the entry point. It loads cases (`loader`, `suite`), runs them on a
server (`constraint_checks`, `sampling_checks`) or on the compiler (`compiler_checks`), compares the
results with a baseline (`baseline`) and writes the reports (`reports`).
"""
