"""Tables of cases, references and checks that several test files share."""
