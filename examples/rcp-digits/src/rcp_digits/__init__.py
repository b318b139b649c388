"""Flow matching on handwritten digits: the plugin of rcp's tutorial."""
