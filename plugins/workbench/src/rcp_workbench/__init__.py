"""Commands for daily work, and trackers. Nothing here is a public Python interface."""
