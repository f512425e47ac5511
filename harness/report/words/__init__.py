"""The wording of each finding. Nothing reads these sentences back."""
