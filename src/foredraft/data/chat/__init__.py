"""Chat templates, loss masks, images and streamed text."""
