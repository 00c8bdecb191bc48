"""Text as data: tables, and tokenizing."""
