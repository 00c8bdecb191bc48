"""The report as people and CI systems read it: JUnit XML, Markdown and HTML."""
