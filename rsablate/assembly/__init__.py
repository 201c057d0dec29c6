"""From resolved settings to a validated detector and criterion."""
