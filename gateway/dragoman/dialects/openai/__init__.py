"""OpenAI's API, with the extensions of Dynamo, vLLM, SGLang and llama.cpp."""
