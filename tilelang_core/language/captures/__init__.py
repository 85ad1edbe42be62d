"""What a traced function reads outside itself, so that a change there traces it again."""
