"""The server of OpenAI's and Anthropic's APIs, which records each call with its token ids."""
