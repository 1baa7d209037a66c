"""Tables, public data sets, the splitter and input validation."""
