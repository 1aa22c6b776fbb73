"""Tables, figures and offline HTML reports."""
