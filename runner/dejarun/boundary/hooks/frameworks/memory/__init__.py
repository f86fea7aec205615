"""Record what a framework loads from its memory, and keep replays away from the real store."""
