"""The command line: each verb parses its flags, calls one function and prints the result."""
