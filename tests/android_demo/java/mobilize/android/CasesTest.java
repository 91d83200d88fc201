package mobilize.android;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import mobilize.android.internal.base.Json;
import mobilize.support.Known;
import mobilize.support.Phone;
import org.junit.Rule;
import org.junit.Test;
import org.junit.runner.RunWith;
import org.robolectric.RobolectricTestRunner;
import org.robolectric.annotation.Config;

/** Plays the cases of chats.json, and writes down what happened. test_same_chat.py judges that. */
@RunWith(RobolectricTestRunner.class)
@Config(sdk = 35)
public class CasesTest {
    @Rule public final Phone phone = new Phone();

    @Test
    public void playsEachCase() throws Exception {
        Map<String, Object> played = Json.object();
        for (Object each : Json.list(Json.parse(Files.readString(Path.of(System.getenv("CASES")))))) {
            Map<String, Object> given = Json.map(each);
            LoadOptions options = new LoadOptions().context((int) Json.integer(given.get("context"), 1 << 20));
            List<Object> steps = new ArrayList<>();
            try (Model model = phone.load(Source.file(Known.bundle((String) given.get("model"))), options)) {
                Chat chat = null;
                for (Object step : Json.list(given.get("steps"))) {
                    chat = Json.at(step, "chat") == null ? chat : model.chat(chatOptions(Json.at(step, "chat")));
                    steps.add(play(chat, Json.map(step)));
                }
            }
            played.put((String) given.get("name"), steps);
        }
        Files.writeString(Path.of("played.json"), Json.write(played));
    }

    private static Object play(Chat chat, Map<String, Object> step) throws Exception {
        List<Object> chunks = new ArrayList<>();
        String error = null;
        try {
            Phone.await(chat.send(messages(step.get("send")), replyOptions(step.get("options")), chunk -> {
                chunks.add(Shell.listed(chunk));
                if (chunks.size() == Json.integer(step.get("cancel_after"), 0)) {
                    chat.stop();
                }
            }));
        } catch (ExecutionException e) {
            error = e.getCause() instanceof MobilizeException failure ? failure.kind.name() : e.getCause().toString();
            error = e.getCause() instanceof IllegalArgumentException ? "BAD_INPUT" : error;
        }
        Usage usage = chat.usage();
        return Json.object("chunks", chunks, "error", error, "usage", usage == null ? null : Json.object(
                "ending", usage.ending.name(),
                "prompt_tokens", usage.promptTokens,
                "reused_tokens", usage.reusedTokens,
                "reply_tokens", usage.replyTokens,
                "thought_tokens", usage.thoughtTokens,
                "early_tokens", usage.replyTokens - usage.decodedTokens,
                "dropped_messages", usage.droppedMessages));
    }

    private static List<Message> messages(Object listed) {
        return Json.list(listed).stream().map(message -> Message.fromJson(Json.write(message))).toList();
    }

    private static ChatOptions chatOptions(Object given) {
        ChatOptions options = new ChatOptions();
        Json.map(given).forEach((key, value) -> {
            switch (key) {
                case "history" -> options.history(messages(value));
                case "tools" -> Json.list(value).forEach(tool -> options.tool(Json.write(tool)));
                case "think" -> options.think((Boolean) value);
                case "temperature" -> options.temperature(((Number) value).doubleValue());
                case "top_p" -> options.topP(((Number) value).doubleValue());
                case "top_k" -> options.topK(((Number) value).intValue());
                case "seed" -> options.seed(((Number) value).intValue());
                case "drop_oldest" -> options.dropOldest((Boolean) value);
                default -> throw new AssertionError(key);
            }
        });
        return options;
    }

    private static ReplyOptions replyOptions(Object given) {
        ReplyOptions options = new ReplyOptions();
        Json.map(given).forEach((key, value) -> {
            switch (key) {
                case "think" -> options.think((Boolean) value);
                case "budget" -> options.thinkingBudget(((Number) value).intValue());
                case "max_tokens" -> options.maxTokens(((Number) value).intValue());
                case "json_schema" -> options.jsonSchema(Json.write(value));
                case "regex" -> options.regex((String) value);
                case "stop" -> options.stopAt(Json.list(value).toArray(new String[0]));
                case "repetition_penalty" -> options.repetitionPenalty(((Number) value).doubleValue());
                case "presence_penalty" -> options.presencePenalty(((Number) value).doubleValue());
                case "frequency_penalty" -> options.frequencyPenalty(((Number) value).doubleValue());
                default -> throw new AssertionError(key);
            }
        });
        return options;
    }
}
