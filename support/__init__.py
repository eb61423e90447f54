"""Files, formats, devices and the terminal. Of the scripts, these use only svdvit's error class."""
