"""One model of a report, and a renderer for each place: terminal, Markdown, HTML and PNG."""
