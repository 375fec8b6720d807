"""Speed, as ratios between things that are timed side by side."""
