"""What earlier releases stored, brought forward to today's formats. No other package knows of old formats."""
