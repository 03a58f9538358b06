"""Text summaries, HTML reports and the writer of the output directory."""
