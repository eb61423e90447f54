"""What every run has: its settings, its photos, its folder and its cache."""
