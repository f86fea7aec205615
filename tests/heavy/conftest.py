import os

# No SDK looks for credentials or prices beyond loopback.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    AGNO_TELEMETRY="false",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    GOOGLE_GEMINI_BASE_URL="http://127.0.0.1:9",
)
