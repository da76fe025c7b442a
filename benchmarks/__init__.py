"""Speed of forebay, as ratios to peers in the same run. See README.md."""
