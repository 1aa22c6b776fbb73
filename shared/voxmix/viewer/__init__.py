"""An offline slice viewer: its page, its script and the files of its cases."""
