// Starts Swagger UI, without the validator that it would call on another host.

SwaggerUIBundle({ url: "openapi.json", dom_id: "#api", validatorUrl: null, tryItOutEnabled: true });
