## Type a prompt and press Enter: its material appears on the ball, which keeps turning.
extends Node3D


func _process(delta: float) -> void:
	$Ball.rotate_y(0.3 * delta)
	if $Maker.is_busy():
		$Status.text = $Maker.get_status()


func _on_prompt_submitted(text: String) -> void:
	$Maker.prompt = text
	$Maker.generate()


func _on_material_ready(_material: StandardMaterial3D) -> void:
	$Status.text = "seed %d" % $Maker.last_seed
