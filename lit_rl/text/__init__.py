"""Messages, templates, thoughts and tool calls, to tokens and back. Nothing here needs a model."""
