"""The report, as JSON, HTML, Markdown and JUnit XML."""
