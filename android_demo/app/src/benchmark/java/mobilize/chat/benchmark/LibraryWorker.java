package mobilize.chat.benchmark;

import android.content.Context;
import java.io.File;
import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.Locale;
import java.util.concurrent.ExecutionException;
import mobilize.android.Backend;
import mobilize.android.Chat;
import mobilize.android.ChatOptions;
import mobilize.android.Chunk;
import mobilize.android.LoadOptions;
import mobilize.android.Message;
import mobilize.android.MobilizeException;
import mobilize.android.MobilizeException.Kind;
import mobilize.android.Model;
import mobilize.android.ReplyOptions;
import mobilize.android.Source;
import mobilize.chat.Disk;
import mobilize.chat.Json;
import org.json.JSONArray;
import org.json.JSONException;
import org.json.JSONObject;

/** Asks the tasks through the library, as a user's app does. A step is a line of JSON; the events are the worker's. */
final class LibraryWorker {
    private static final long POLL_MILLIS = 20;
    private static final int NO_STEP_CAME = 3;

    private final Context app;
    private Model model;

    LibraryWorker(Context app) {
        this.app = app;
    }

    /** Returns the exit code. */
    int work(File folder, int idleSeconds) {
        for (int number = 0; ; number++) {
            try {
                String line = awaitStep(new File(folder, number + ".step"), idleSeconds);
                if (line == null) {
                    return NO_STEP_CAME;
                }
                JSONObject step = Json.parse(line);
                String verb = step.getString("verb");
                Worker.say("step", verb);
                switch (verb) {
                    case "load" -> load(step);
                    case "send" -> send(step);
                    default -> model.close();
                }
                Worker.say("done", "");
                if (verb.equals("quit")) {
                    return 0;
                }
            } catch (ExecutionException e) {
                Worker.say("failed", String.valueOf(e.getCause().getMessage()));
            } catch (IOException | JSONException | InterruptedException | IllegalArgumentException e) {
                Worker.say("failed", String.valueOf(e.getMessage()));
            }
        }
    }

    private static String awaitStep(File file, int idleSeconds) throws IOException, InterruptedException {
        for (double end = Benchmark.seconds() + idleSeconds; Benchmark.seconds() < end; Thread.sleep(POLL_MILLIS)) {
            String line = Disk.text(file);
            if (line.endsWith("\n")) {
                return line;
            }
        }
        return null;
    }

    private void load(JSONObject step) throws IOException, JSONException, ExecutionException, InterruptedException {
        Backend backend = Backend.valueOf(step.getString("backend").toUpperCase(Locale.ROOT));
        LoadOptions options = new LoadOptions().backend(backend).ignoreMemory(true);
        if (step.has("threads")) {
            options.threads(step.getInt("threads"));
        }
        if (step.has("context")) {
            options.context(step.getInt("context"));
        }
        model = Model.load(app, Source.file(new File(step.getString("path"))), options).get();
        if (model.backend != backend) {
            throw new IOException(model.gpuFailure);
        }
    }

    private void send(JSONObject step) throws JSONException, ExecutionException, InterruptedException {
        List<Message> history = new ArrayList<>();
        JSONArray messages = step.getJSONArray("messages");
        for (int i = 0; i < messages.length(); i++) {
            history.add(Message.fromJson(messages.getString(i)));
        }
        List<Message> question = new ArrayList<>();
        question.add(history.remove(history.size() - 1));
        ChatOptions options = new ChatOptions().history(history).seed(0).reuseStart(false);
        if (step.has("think")) {
            options.think(step.getBoolean("think"));
        }
        if (step.has("temperature")) {
            options.temperature(step.getDouble("temperature"));
        }
        JSONArray tools = step.getJSONArray("tools");
        for (int i = 0; i < tools.length(); i++) {
            options.tool(tools.getString(i));
        }
        ReplyOptions asked = new ReplyOptions().maxTokens(step.getInt("max_tokens"));
        if (step.has("json_schema")) {
            asked.jsonSchema(step.getString("json_schema"));
        }
        Chat chat = model.chat(options);
        if (step.getBoolean("shows_prompt")) {
            Worker.say("text", chat.prompt(question.get(0)).get());
        }
        try {
            Worker.say("ending", chat.send(question, asked, LibraryWorker::report).get().usage.ending.name());
            Worker.say("decoded", "");
        } catch (ExecutionException e) {
            if (!(e.getCause() instanceof MobilizeException failure)
                    || (failure.kind != Kind.CONTEXT_FULL && failure.kind != Kind.BAD_REPLY)) {
                throw e;
            }
            Worker.say("ending", failure.kind.name());
            Worker.say("decoded", failure.kind == Kind.BAD_REPLY ? failure.getMessage() : "");
        }
    }

    private static void report(Chunk chunk) {
        if (chunk.kind == Chunk.Kind.TOOL_CALL) {
            Worker.say("call", new JSONArray().put(chunk.text).put(chunk.argumentsJson).toString());
            return;
        }
        JSONObject message = chunk.kind == Chunk.Kind.THOUGHT
                ? Json.object("channels", Json.object("thought", chunk.text))
                : Json.object("content", chunk.text);
        Worker.say("chunk", message.toString());
    }
}
