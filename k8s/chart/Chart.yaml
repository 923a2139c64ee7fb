apiVersion: v2
name: tealway
description: Self-hosted tunnels that are upgraded without a failed request
type: application
version: 0.1.0
appVersion: 0.1.0
