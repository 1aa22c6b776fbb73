"""Finding, describing, checking and splitting cases, and making synthetic ones."""
