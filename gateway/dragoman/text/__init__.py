"""Model input and output text: prompts, tokens, tool calls, reasoning and stop strings."""
