"""The one reader of tables, which serves logs, recorded draws and pasted targets."""
