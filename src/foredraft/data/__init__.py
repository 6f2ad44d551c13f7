"""Text in and out: prompt files, chat templates, and stored features."""
