package mobilize.chat.engine;

import java.io.File;
import java.io.IOException;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import org.json.JSONObject;

/** A bundle's metadata, read without loading it. It may come from any tool. */
public final class Model {
    private static final int DEFAULT_CONTEXT = 4096;
    private static final int CPU = 1;
    private static final int GPU = 2;

    public final File file;
    public final String name;
    /** The cap on a chat's tokens. */
    public final int context;
    /** The backends that it runs on, the preferred one first. */
    public final List<Backend> backends;
    public final boolean thinks;
    public final boolean callsTools;
    /** The RAM that mobilize predicted. Without a prediction, the file's size, which is the least it can take. */
    public final long peakBytes;

    /** The most tokens that a conversation can go back by. Layers with a sliding window keep no more. */
    final int rewind;
    final BundleHeader header;
    final int topK;
    final float topP;
    final float temperature;
    /** The checkpoint's three penalties. 1, 0 and 0 mean none. */
    final float repetitionPenalty;
    final float presencePenalty;
    final float frequencyPenalty;
    /** Whether mobilize 0.2.0 or earlier wrote the bundle, which then suppresses such text as Chinese punctuation. */
    final boolean suppressesCharacters;

    Model(File file, String fileName) throws IOException {
        header = new BundleHeader(file);
        JSONObject manifest = header.manifest;
        double[] facts = LiteRtLm.describe(LiteRtLm.bytes(file.getPath()));
        if (facts == null) {
            throw LiteRtLm.failure();
        }
        this.file = file;
        JSONObject source = manifest.optJSONObject("source");
        name = source == null
                ? fileName.replaceFirst("\\.litertlm$", "")
                : source.optString("model").replaceFirst(".*/", "");
        peakBytes = manifest.optLong("predicted_peak_bytes", file.length());
        rewind = manifest.optInt("rewind", Integer.MAX_VALUE);
        context = facts[0] > 0 ? (int) facts[0] : DEFAULT_CONTEXT;
        thinks = facts[1] != 0;
        callsTools = facts[2] != 0;
        topK = Math.max((int) facts[3], 1);
        topP = facts[4] > 0 ? (float) facts[4] : 1;
        temperature = facts[5] > 0 ? (float) facts[5] : 1;
        JSONObject stated = manifest.optJSONObject("penalties");
        JSONObject penalties = stated == null ? new JSONObject() : stated;
        repetitionPenalty = (float) penalties.optDouble("repetition", 1);
        presencePenalty = (float) penalties.optDouble("presence", 0);
        frequencyPenalty = (float) penalties.optDouble("frequency", 0);
        suppressesCharacters = source != null && stated == null;

        List<Backend> allowed = new ArrayList<>();
        for (int i = 6; i < facts.length; i++) {
            if (facts[i] == CPU || facts[i] == GPU) {
                allowed.add(facts[i] == CPU ? Backend.CPU : Backend.GPU);
            }
        }
        if (allowed.isEmpty()) {
            throw new ChatException("This bundle has no language model for a CPU or a GPU. Choose another.");
        }
        backends = Collections.unmodifiableList(allowed);
    }
}
