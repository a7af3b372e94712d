apiVersion: v2
name: tensortap
description: Collectors for tensortap, which says which request, layer and GPU went wrong
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
