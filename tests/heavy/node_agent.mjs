// A support agent on the Vercel AI SDK. It takes its addresses from the usual variables.
import { createOpenAI } from "@ai-sdk/openai";
import { OTLPTraceExporter } from "@opentelemetry/exporter-trace-otlp-http";
import { BatchSpanProcessor, NodeTracerProvider } from "@opentelemetry/sdk-trace-node";
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";

const provider = new NodeTracerProvider({
  spanProcessors: [new BatchSpanProcessor(new OTLPTraceExporter())],
});
provider.register();

const refund = tool({
  description: "Refund an order.",
  inputSchema: z.object({ order: z.string() }),
  execute: async ({ order }) => `refunded ${order}`,
});

for (const prompt of process.argv.slice(2)) {
  await generateText({
    model: createOpenAI().chat("m-1"),
    system: "Help the customer.",
    prompt,
    temperature: 0.2,
    tools: { refund },
    stopWhen: stepCountIs(3),
    experimental_telemetry: { isEnabled: true, functionId: "support" },
  });
}
await provider.shutdown();
