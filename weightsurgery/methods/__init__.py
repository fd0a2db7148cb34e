"""One typed call for each command: a pure array function and a small plan builder."""
