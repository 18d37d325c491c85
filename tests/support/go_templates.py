"""Templates in Go's language that use what those in Ollama's library do."""

WITH_MESSAGES = """\
{{- $question := -1 }}{{/* The last one. */}}
{{- range $index, $_ := .Messages }}
{{- if eq .Role "user" }}{{ $question = $index }}{{ end }}
{{- end }}
{{- if not .System }}[SYSTEM_PROMPT]You keep the mill.[/SYSTEM_PROMPT]{{ end }}
{{- range $index, $message := .Messages }}
{{- $last := eq (len (slice $.Messages $index)) 1 }}
{{- if eq .Role "system" }}[SYSTEM_PROMPT]{{ .Content }}[/SYSTEM_PROMPT]
{{- else if eq $message.Role "user" }}
{{- if and (eq $question $index) $.Tools }}[AVAILABLE_TOOLS]
{{- range $.Tools }}{{ .Function.Name }}(
{{- range $name, $value := .Function.Parameters.Properties }}
{{- $name }}: {{ $value | toTypeScriptType }};{{ end }})
{{- end }}[/AVAILABLE_TOOLS]
{{- end }}[INST]{{ .Content }}[/INST]
{{- else if eq .Role "assistant" }}{{ .Content }}
{{- range .ToolCalls }}[TOOL_CALLS]{{ .Function.Name }}[ARGS]{{ .Function.Arguments }}{{ end }}
{{- if or .ToolCalls (not $last) }}</s>{{ end }}
{{- else }}[TOOL_RESULTS]{{ printf "%s" .Content }}[/TOOL_RESULTS]
{{- end }}
{{- end }}"""
WITH_A_PROMPT = """\
{{ with .System }}<|system|>{{ . }}<|end|>
{{ end }}{{ if .Prompt }}<|user|>{{ .Prompt }}<|end|>
{{ end }}<|assistant|>{{ .Response }}<|end|>
"""
