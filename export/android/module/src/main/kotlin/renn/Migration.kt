package renn

import org.json.JSONArray
import org.json.JSONObject

/** Migrates the fields that this client reads from format 1 or 2 to format 3, in place. */
internal fun migrate(json: JSONObject) {
    if (json.isNull("servers")) json.put("servers", 1)
    if (json.isNull("rounds")) json.put("rounds", 1)
    if (json.isNull("round_shapes")) json.put("round_shapes", JSONArray().put(json.getRequired<JSONObject>("shapes")))
    if (json.isNull("output_kind")) json.put("output_kind", "probabilities")
    // In those formats, a second server always meant shares.
    json.put("encoding", if (json.getInteger("servers") > 1) "shares" else "numbers")
    json.put("image_fit", JSONObject().put("interpolation", "bilinear"))
    json.put("familiarity", JSONObject.NULL)
    json.put("fingerprints", JSONObject.NULL)
}
