"""Plain data and graph helpers that every other package builds on."""
