"""What only the scripts and tasks of earlier releases need. Their run folders are read in store/upgrade.py."""
