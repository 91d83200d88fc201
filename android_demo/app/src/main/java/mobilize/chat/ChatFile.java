package mobilize.chat;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.File;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.StandardCopyOption;
import java.util.ArrayList;
import java.util.List;
import org.json.JSONArray;
import org.json.JSONException;
import org.json.JSONObject;

/** The chat on disk, as JSON with a version. */
final class ChatFile {
    static final int SCHEMA = 1;
    static final int MAX_BYTES = 8 << 20;

    private final File file;

    ChatFile(File file) {
        this.file = file;
    }

    void save(List<Turn> turns) throws IOException {
        JSONArray saved = new JSONArray();
        for (Turn turn : turns) {
            saved.put(write(turn));
        }
        Disk.replace(file, Json.object("schema", SCHEMA, "turns", saved).toString().getBytes(UTF_8));
    }

    /** Reads the saved turns. A file that can't be read is renamed, so that the next save doesn't destroy it. */
    List<Turn> load() throws IOException {
        List<Turn> turns = new ArrayList<>();
        if (!file.exists()) {
            return turns;
        }
        try {
            if (file.length() > MAX_BYTES) {
                throw new JSONException("It is larger than 8 MiB");
            }
            JSONObject document = Json.parse(new String(Files.readAllBytes(file.toPath()), UTF_8));
            if (document.getInt("schema") > SCHEMA) {
                throw new JSONException("A newer version of this app wrote it");
            }
            JSONArray saved = document.getJSONArray("turns");
            for (int i = 0; i < saved.length(); i++) {
                turns.add(read(saved.getJSONObject(i)));
            }
            return turns;
        } catch (JSONException | IllegalArgumentException e) {
            File aside = new File(file + ".unread");
            Files.move(file.toPath(), aside.toPath(), StandardCopyOption.REPLACE_EXISTING);
            throw new IOException("It is kept as " + aside.getName() + ". " + e.getMessage());
        }
    }

    private static JSONObject write(Turn turn) {
        JSONArray steps = new JSONArray();
        for (Turn.Step step : turn.steps) {
            JSONArray calls = new JSONArray();
            for (Turn.Call call : step.calls) {
                calls.put(Json.object("name", call.name, "arguments", call.arguments, "result", call.result));
            }
            steps.put(Json.object("thought", step.thought, "text", step.text, "calls", calls));
        }
        return Json.object(
                "message", turn.message,
                "steps", steps,
                // A running turn is saved as stopped, since it is read back only if the process ended during it.
                "status", (turn.status == Turn.Status.RUNNING ? Turn.Status.STOPPED : turn.status).name(),
                "error", turn.error,
                "first_token_s", turn.stats.firstTokenSeconds,
                "decoded_tokens", turn.stats.decodedTokens,
                "decode_s", turn.stats.decodeSeconds,
                "context_tokens", turn.stats.contextTokens);
    }

    private static Turn read(JSONObject turn) throws JSONException {
        List<Turn.Step> steps = new ArrayList<>();
        JSONArray savedSteps = turn.getJSONArray("steps");
        for (int i = 0; i < savedSteps.length(); i++) {
            JSONObject step = savedSteps.getJSONObject(i);
            List<Turn.Call> calls = new ArrayList<>();
            JSONArray savedCalls = step.getJSONArray("calls");
            for (int j = 0; j < savedCalls.length(); j++) {
                JSONObject call = savedCalls.getJSONObject(j);
                JSONObject arguments = call.getJSONObject("arguments");
                calls.add(new Turn.Call(call.getString("name"), arguments, call.getString("result")));
            }
            steps.add(new Turn.Step(step.getString("thought"), step.getString("text"), calls));
        }
        Turn.Stats stats = new Turn.Stats(
                turn.getDouble("first_token_s"),
                turn.getInt("decoded_tokens"),
                turn.getDouble("decode_s"),
                turn.getInt("context_tokens"));
        Turn.Status status = Turn.Status.valueOf(turn.getString("status"));
        return new Turn(turn.getString("message"), steps, status, turn.getString("error"), stats);
    }
}
