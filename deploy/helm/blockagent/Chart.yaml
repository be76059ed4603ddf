apiVersion: v2
name: blockagent
description: CSI drivers for nodes that run the blockagent package
type: application
version: 0.1.0
appVersion: "0.1.0"
