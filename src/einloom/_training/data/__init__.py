"""From a user's file or records to checked, tokenised examples."""
