# From github.com/kubernetes-sigs/jobset, copyright The Kubernetes Authors, under the Apache License 2.0.
# Trimmed from 800 kB to the parts of the spec that meshrun sets. The Job template's schema is left out:
# the tests submit the template as a Job, which is the stricter check.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: jobsets.jobset.x-k8s.io}
spec:
  group: jobset.x-k8s.io
  names: {kind: JobSet, listKind: JobSetList, plural: jobsets, singular: jobset}
  scope: Namespaced
  versions:
  - name: v1alpha2
    served: true
    storage: true
    subresources:
      status: {}
    schema:
      openAPIV3Schema:
        type: object
        properties:
          spec:
            type: object
            properties:
              failurePolicy:
                type: object
                properties:
                  maxRestarts: {type: integer}
                  restartStrategy:
                    type: string
                    enum: [Recreate, BlockingRecreate, InPlaceRestart]
                  rules:
                    type: array
                    items:
                      type: object
                      required: [action, name]
                      properties:
                        action:
                          type: string
                          enum: [FailJobSet, RestartJobSet, RestartJobSetAndIgnoreMaxRestarts, RestartJob, RestartJobAndIgnoreMaxRestarts]
                        name: {type: string}
                        onJobFailureMessagePatterns:
                          type: array
                          items: {type: string}
                        onJobFailureReasons:
                          type: array
                          items: {type: string}
                        targetReplicatedJobs:
                          type: array
                          items: {type: string}
              network:
                type: object
                properties:
                  enableDNSHostnames: {type: boolean}
                  publishNotReadyAddresses: {type: boolean}
                  subdomain: {type: string}
              replicatedJobs:
                type: array
                items:
                  type: object
                  required: [name, template]
                  properties:
                    name: {type: string}
                    replicas: {type: integer}
                    template: {type: object, x-kubernetes-preserve-unknown-fields: true}
              suspend: {type: boolean}
          status: {type: object, x-kubernetes-preserve-unknown-fields: true}
